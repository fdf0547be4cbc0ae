import os

import pytest


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """Nothing of whoever runs the tests may choose an address or a key."""
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "GEMINI_", "GROQ_", "LANGSMITH_")):
            monkeypatch.delenv(name)
