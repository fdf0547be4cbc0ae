"""Counts the tries' answers, and says when more tries are of no use."""

from collections.abc import Sequence

from .answers import Value, agree

SAFE_LEAD = 2


def groups_of(values: Sequence[Value | None]) -> list[list[int]]:
    """Groups the indexes of the answers that agree, the winning group first. None casts no vote.

    Of two groups of one size, the one that began earlier comes first.
    """
    groups: list[dict[int, Value]] = []
    for index, value in enumerate(values):
        if value is None:
            continue
        # With every member, as "4" agrees with both "4 km" and "4 miles".
        group = next((each for each in groups if all(agree(value, other) for other in each.values())), None)
        if group is None:
            groups.append({index: value})
        else:
            group[index] = value
    return sorted((list(group) for group in groups), key=len, reverse=True)


def is_settled(groups: Sequence[Sequence[int]], ran: int, most: int) -> bool:
    """Says whether the leader is far enough ahead, or the tries that are left cannot overtake it."""
    if not groups or ran < 2:  # one answer says nothing of how sure it is
        return False
    leader, *rivals = groups
    lead = len(leader) - max(map(len, rivals), default=0)
    left = most - ran
    can_lose_a_tie = any(len(rival) + left == len(leader) and rival[0] < leader[0] for rival in rivals)
    return lead >= SAFE_LEAD or (lead >= left and not can_lose_a_tie)


def is_hopeless(groups: Sequence[Sequence[int]], ran: int) -> bool:
    """Says whether the tries with no answer are safely ahead. They cost the most, as they use every step."""
    answered = sum(map(len, groups))
    return (ran - answered) - answered >= SAFE_LEAD
