from scripted import call

SCRIPT = [
    call("python", code="print(totals(sales).idxmax())"),
    lambda messages: f"{messages[-1]['content'].strip()} sold the most.",
]
