"""Drafters that propose a whole block in one pass: DFlash, DFlash2, DSpark, Domino and TreeFlash."""
