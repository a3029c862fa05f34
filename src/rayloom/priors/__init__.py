"""Learned initialisations: weights from which a new member of a class of signals is fitted in a few steps."""
