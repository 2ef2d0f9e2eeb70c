"""Word problems of one operation, a calculator, and demonstrations of how to call it.

Every problem draws its numbers alike: `a` has five digits and is a multiple of `b`, which has three. So only the words
say which operation is wanted. The test wordings share no sentence and no subject with the training ones.
"""

import operator
import random
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}

# The warm start sees these alone. They name their operation, and tell no story.
QUESTIONS = {
    "+": ["What is {a} plus {b}?", "Add {b} to {a}.", "Find the sum of {b} and {a}."],
    "-": ["What is {a} minus {b}?", "Subtract {b} from {a}.", "Find the difference between {a} and {b}."],
    "*": ["What is {a} times {b}?", "Multiply {b} by {a}.", "Find the product of {a} and {b}."],
    "/": ["What is {a} divided by {b}?", "Divide {a} by {b}.", "How many times does {b} go into {a}?"],
}

NAMES = ["Anna", "Ben", "Carla", "Dev", "Emma", "Farid", "Grace", "Hugo"]
THINGS = ["apples", "stamps", "bricks", "coins", "pencils", "cards", "nails", "shells", "bottles", "buttons", "eggs"]
BOXES = [("box", "boxes"), ("bag", "bags"), ("crate", "crates"), ("barrel", "barrels"), ("truck", "trucks")]
TRAINING = {
    "+": [
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "One {box} holds {b} {things} and another holds {a}. How many {things} are there in total?",
        "A shop sold {a} {things} on Monday and {b} on Tuesday. How many did it sell altogether?",
        "{name} had {b} {things} and was given another {a}. How many does {name} have?",
        "There are {a} red {things} and {b} green {things}. How many {things} are there in all?",
        "A town had {a} people, and {b} people moved in. How many people live there now?",
        "{name} drove {a} miles last year and {b} miles this year. How far did {name} drive over both years?",
        "A car costs {a} dollars, and the tax adds {b} dollars. What is the full cost?",
        "A store receives {b} new {things}. It already had {a}. How many does it have after the delivery?",
        "{name} scored {a} points and then earned {b} extra points. What is the final score?",
        "A price of {a} dollars rises by {b} dollars. What is the new price?",
        "How many {things} are there if {b} {things} are put together with {a} {things}?",
    ],
    "-": [
        "{name} has {a} {things} and gives away {b}. How many {things} does {name} have now?",
        "A {box} held {a} {things}, but {b} fell out. How many {things} are left?",
        "A shop sold {b} of its {a} {things}. How many remain?",
        "{name} lost {b} {things}. Before that, {name} had {a}. How many does {name} still have?",
        "There are {a} red {things} and {b} green {things}. How many more are red than green?",
        "A town had {a} people, and {b} people moved away. How many people live there now?",
        "A journey is {a} miles long, and {name} has driven {b} miles. How far is there still to go?",
        "A car costs {a} dollars, and the seller takes {b} dollars off. What is the cost then?",
        "Of {a} {things}, {b} are broken. How many are not broken?",
        "{name} had {a} dollars and spent {b} dollars. How much money is left?",
        "A price of {a} dollars falls by {b} dollars. What is the new price?",
        "How many {things} are there if {b} {things} are removed from a pile of {a}?",
    ],
    "*": [
        "{name} has {b} {boxes} with {a} {things} in each. How many {things} does {name} have?",
        "Each {box} holds {b} {things}. How many {things} are there in {a} {boxes}?",
        "A shop sells {a} {things} every day. How many does it sell in {b} days?",
        "{name} gives {b} {things} to each of {a} people. How many {things} does {name} give away in total?",
        "There are {b} rows of {a} {things}. How many {things} are there in all?",
        "A country has {b} towns, and {a} people live in every town. How many people live there?",
        "{name} drives {b} miles per day for {a} days. How far does {name} drive?",
        "One car costs {a} dollars. What do {b} cars cost?",
        "A machine makes {b} {things} an hour. How many does it make in {a} hours?",
        "{name} earns {a} dollars a month for {b} months. How much money is that altogether?",
        "A field is {a} feet long and {b} feet wide. What is its area?",
        "How many {things} are needed to fill {a} {boxes} with {b} {things} each?",
    ],
    "/": [
        "{name} packs {a} {things} equally into {b} {boxes}. How many {things} are in each {box}?",
        "Each {box} holds {b} {things}. How many {boxes} are needed for {a} {things}?",
        "A shop sold {a} {things} in {b} days. How many did it sell per day?",
        "{b} people share {a} {things} evenly. How many does each person get?",
        "There are {a} {things} in rows of {b}. How many rows are there?",
        "{a} people are split into {b} equal groups. How many people are in one group?",
        "{name} drives {b} miles per day. How many days does a journey of {a} miles take?",
        "{name} paid {a} dollars for {b} chairs. What did one chair cost?",
        "A machine makes {b} {things} an hour. How long does it take to make {a} {things}?",
        "{name} earned {a} dollars over {b} weeks. What was the average for a week?",
        "A rope of {a} feet is cut into pieces of {b} feet. How many pieces are there?",
        "How many {boxes} can be filled from {a} {things}, with {b} {things} in every {box}?",
    ],
}
TEST = {
    "+": [
        "A library owns {a} books. A donor brings {b} more. How many books does the library own after that?",
        "A stadium seats {b} guests indoors and {a} outdoors. What is the total number of seats?",
        "A forest had {a} trees before rangers planted another {b}. How many trees stand in it today?",
        "In the morning {b} passengers used the airport, and in the evening {a} did. How many used it that day?",
        "A plane flying at {a} metres climbs {b} metres higher. What height does it reach?",
        "A farmer keeps {a} sheep and {b} goats. How many animals is that combined?",
    ],
    "-": [
        "A library owns {a} books. Readers borrow {b} of them. How many books stay on the shelves?",
        "A stadium has {a} seats, of which {b} are taken. How many seats are empty?",
        "A storm destroyed {b} of the {a} trees in a forest. How many trees survived?",
        "A tank contained {a} litres of water until {b} litres leaked out. How much water is left in it?",
        "A plane flying at {a} metres drops {b} metres lower. What height does it reach?",
        "A farmer keeps {b} goats and {a} sheep. How many fewer goats than sheep are there?",
    ],
    "*": [
        "A library owns {a} books of {b} pages each. How many pages is that?",
        "A stadium sells {a} tickets at {b} euros per ticket. How much does it take in?",
        "Rangers plant {b} trees on every acre of a forest of {a} acres. How many trees do they plant?",
        "A pump moves {a} litres of water a minute. How much water does it move in {b} minutes?",
        "An airline runs {a} flights, and each flight carries {b} passengers. How many passengers does it carry?",
        "A single cow eats {b} kilos of hay. How much hay do {a} cows eat?",
    ],
    "/": [
        "A library spreads {a} books evenly over {b} shelves. How many books go on a shelf?",
        "A stadium took in {a} euros from tickets at {b} euros per ticket. How many tickets did it sell?",
        "Rangers plant {a} trees, {b} to an acre. How many acres do they cover?",
        "A pump moves {b} litres of water a minute. How many minutes does it need for {a} litres?",
        "An airline carried {a} passengers on {b} equally full flights. How many were on each flight?",
        "A farmer has {b} cows, which get equal shares of {a} kilos of hay. How much does one cow get?",
    ],
}


def calculate(expression: str) -> str:
    """Work out one operation on two whole numbers, such as 12 * 34."""
    parts = re.fullmatch(r"\s*(\d{1,20})\s*([-+*/])\s*(\d{1,20})\s*", expression)
    if not parts:
        raise ValueError("give two whole numbers with one of + - * / between them")
    a, sign, b = int(parts[1]), parts[2], int(parts[3])
    return f"{a / b:.4g}" if sign == "/" and a % b else str(OPERATIONS[sign](a, b))


def problems(wordings, each):
    """So many rows for each wording, always the same ones."""
    rows = []
    for wording, sign in {text: sign for sign, texts in wordings.items() for text in texts}.items():
        rng = random.Random(wording)
        for _ in range(each):
            b, (box, boxes) = rng.randrange(101, 1000), rng.choice(BOXES)
            a = b * rng.randint(10_000 // b + 1, 99_999 // b)
            text = wording.format(a=a, b=b, name=rng.choice(NAMES), things=rng.choice(THINGS), box=box, boxes=boxes)
            first, second = (b, a) if sign in "+*" and wording.index("{b}") < wording.index("{a}") else (a, b)
            prompt, answer = [{"role": "user", "content": text}], str(OPERATIONS[sign](a, b))
            rows.append({"prompt": prompt, "answer": answer, "expression": f"{first} {sign} {second}"})
    return rows


def demonstrations(each):
    def chat(row):
        function = {"name": "calculate", "arguments": {"expression": row["expression"]}}
        return [
            *row["prompt"],
            {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "name": "calculate", "content": calculate(row["expression"])},
            {"role": "assistant", "content": row["answer"]},
        ]

    return [{"messages": chat(row)} for row in problems(QUESTIONS, each)]
