"""The drafters beside `MTPDrafter` in generate.py."""
