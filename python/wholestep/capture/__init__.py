"""The Python half of src/capture."""
