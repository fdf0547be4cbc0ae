"""When two answers have the same value, and when the vote is over."""

import pytest

from sandbox.agent.tries.answers import agree, value_of
from sandbox.agent.tries.votes import groups_of, is_settled

# For each question, groups of answers. Each agrees with those of its group, and with no other.
ANSWERS = {
    "How many games were played in 2008?": [
        ["There are 4 games.", "4", "4.0", "four", "答案是4", "**4**", "In 2008, four games were played.", "四"],
        ["14"], ["-4", "−4.00"], ["40"], ["0.4", ".4"], ["4 million"], ["It is not 4."], ["4 or 5"], ["more than 4", ">4"],
        ["1,234", "1234 games"], ["1.234"], ["1, 234"], ["twenty-one", "21"], ["2008"], ["2-1"], ["1-2"],
    ],
    "Which country won the most medals?": [
        ["Italy won the most.", "The answer is Italy", "italy", '"Italy"', "The country with the most medals is Italy."],
        ["France"], ["Italy and France", "France, Italy", "['Italy', 'France']", "- France\n- Italy"],
        ["Italy did not win."], ["South Korea"], ["North Korea"], ["Korea"], ["US"], ["IT"],
    ],
    "Who won more medals, Italy or France?": [
        ["Italy", "Italy won more medals than France.", "The answer is Italy.", "Italy won more, with 12 medals."],
        ["France", "France won more medals than Italy."], ["Neither."], ["Between Italy and France, it is France."],
    ],
    "Did John Smith or John Doe finish first?": [["John Smith", "Smith finished first."], ["John Doe did.", "Doe"]],
    "Is the total above or below 50?": [["Above.", "It is above 50."], ["below", "The total is below 50."]],
    "How many won gold or silver?": [["3", "3 won gold or silver."], ["4 won gold or silver."]],
    "Did Italy win in 2008?": [["Yes", "Yes, Italy won in 2008.", "True", "是的。"], ["No.", "No, it did not.", "False"]],
    "Who came after Ann Lee?": [["Bob Ray", "Bob Ray came after Ann Lee."], ["Bob Lee"], ["Ann Lee"], ["Ann Ray"]],
    "How many of the top 3 scored 2 goals?": [["2", "Two."], ["3"], ["1", "1 of the top 3 scored 2 goals."]],
    "How many scored more than 4?": [["3", "3 players scored more than 4."], ["At most 3."]],
    "How did the revenue change?": [["It rose by 4."], ["It fell by 4."]],
    "How far is it?": [["4 km", "It is 4 km."], ["4 miles"], ["1:02.50"], ["1:02.5"]],
    "Rank the teams.": [["Ajax, Roma", "Ajax and Roma"], ["Roma, Ajax"]],
    "What are the scores?": [["Ajax 3, Roma 2"], ["Ajax 2, Roma 3"]],
    "Which one is it?": [["A", "The answer is A."], ["B"], ["C++"], ["C#"], ["C"], ["No. 5"], ["No. 6"], ["?"], ["!"]],
    "哪个国家的奖牌最多？": [["意大利", "意大利的奖牌最多。", "答案是意大利。"], ["中国"], ["美国"], ["不是意大利"]],
    "一共有多少场比赛？": [["一共有4场比赛。", "4", "共四场"], ["十四场"], ["4万"]],
    "意大利还是法国的奖牌更多？": [["意大利", "意大利的奖牌更多。"], ["法国", "法国的奖牌更多。"]],
}  # fmt: skip


@pytest.mark.parametrize("question", ANSWERS)
def test_answers_agree_by_their_values(question):
    answers = [(text, n) for n, group in enumerate(ANSWERS[question]) for text in group]
    misjudged = [
        (one, other)
        for one, group in answers
        for other, others_group in answers
        if agree(value_of(one, question), value_of(other, question)) != (group == others_group)
    ]
    assert misjudged == []


@pytest.mark.parametrize(
    ("one", "other", "printed", "agrees"),
    [
        ("Italy, with 12 medals.", "Italy", "Italy", True),
        ("Italy, with 12 medals.", "Italy", "", False),
        ("Italy came first.", "Italy leads.", "'Italy'", True),
        ("Italy, with 12.", "Italy, with 13.", "Italy", False),
        ("Italy, with 12.", "France, with 12.", "12", False),
        ("Italy and France", "Italy", "Italy", False),
        ("4", "5", "4", False),
    ],
)
def test_what_a_step_printed_tells_the_answer_from_the_remarks(one, other, printed, agrees):
    assert agree(*(value_of(text, "Which country won?", printed) for text in (one, other))) == agrees


@pytest.mark.parametrize(
    ("most", "answers", "winner"),
    [(5, "11", 0), (2, "12", 0), (5, "1211", 0), (5, "1222", 1), (5, "1231", 0), (5, "12321", 0), (5, "12345", 0),
     (5, "-11", 1), (3, "-1", 1), (3, "122", 1), (9, "121211", 0)],
)  # fmt: skip
def test_the_tries_stop_as_soon_as_the_lead_is_safe(most, answers, winner):
    values = [None if answer == "-" else value_of(answer, "") for answer in answers]
    stops = [is_settled(groups_of(values[:ran]), ran, most) for ran in range(1, len(values) + 1)]
    assert stops == [False] * (len(values) - 1) + [True]
    assert groups_of(values)[0][0] == winner


def test_a_vague_answer_does_not_join_two_that_differ():
    assert groups_of([value_of(text, "How far?") for text in ("4", "4 km", "4 miles")]) == [[0, 1], [2]]
