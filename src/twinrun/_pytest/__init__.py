"""The pytest plugin. It is loaded into every test run, so it imports nothing heavy."""
