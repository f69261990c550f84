"""Prints whether the hub serves the tests' model. Any failure but its 403 or 404 is an error.

It leaves out our own loader, so that a fault there cannot switch that loader's tests off.
"""

import huggingface_hub

try:
    huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="config.json")
    print("served")
except Exception as error:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if response is None or response.status_code not in (403, 404):
        raise
    print("not served")
