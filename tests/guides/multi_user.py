"""The model's answers quote what the sandbox really returned, so the guide's output shows whose state it was."""

from scripted import call


def quote(messages):
    return messages[-1]["content"].strip()


ADD_UP = call("python", code="print(sum(prices))")
SCRIPT = [
    call("python", code="prices = [int(line) for line in open('prices.txt')]\nprint(sum(prices))"),
    quote,
    call("python", code="print('Yes.' if 'prices' in dir() or __import__('os').listdir() else 'No.')"),
    quote,
    call("python", code="prices = [2 * price for price in prices]\nprint(sum(prices))"),
    quote,
    ADD_UP,
    quote,
    call("python", code="open('total.txt', 'w').write(str(sum(prices)))"),
    "I wrote total.txt.",
]
