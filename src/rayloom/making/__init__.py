"""How `make` goes through its stages, so that it can be left and taken up again."""
