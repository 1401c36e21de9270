"""Departures from the convention: their names, and how the user hears of them."""
