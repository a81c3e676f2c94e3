"""The tools and errands of the tool loop."""

ROLE = "You work at the desk of a parcel service."
STRING, WHOLE = {"type": "string"}, {"type": "integer"}
PARAMETERS = {
    "find_parcel": {"tracking_number": STRING, "carrier": STRING},
    "book_pickup": {"city": STRING, "weekday": STRING, "parcel_count": WHOLE},
    "quote_price": {"origin_city": STRING, "destination_city": STRING, "weight_kg": WHOLE},
}
FUNCTIONS = [
    {
        "name": name,
        "description": name.replace("_", " "),
        "parameters": {"type": "object", "properties": keys, "required": list(keys)},
    }
    for name, keys in PARAMETERS.items()
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CITIES = ("Oslo", "Porto", "Graz", "Lyon", "Cork", "Turku", "Ghent")
ERRANDS = (
    "Where is parcel NX{n}4417, sent with Northline?",
    "Book a pickup of {n} parcels in {a} on Friday.",
    "What does {n} kg from {a} to {b} cost?",
)


def errand(turn: int, shift: int) -> str:
    number = turn + shift
    return ERRANDS[turn % 3].format(n=number + 2, a=CITIES[number % 7], b=CITIES[(number + 3) % 7])
