"""Learned initialisations (Tancik et al. 2021), for pictures and for scenes."""
