"""What the demo runs. Its models are every command's default."""

DEMO_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEMO_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_PROMPT = (
    "A bakery makes 14 trays of rolls, with 12 rolls on each tray. It sells 95 rolls in the morning and 48 in the "
    "afternoon. How many rolls are left at the end of the day?"
)
