"""Turns stored runs into data frames, comparisons, plots and reports."""
