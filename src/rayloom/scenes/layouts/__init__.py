"""A reader for each way of laying out posed images in a folder. `scenes/readers.py` chooses among them."""
