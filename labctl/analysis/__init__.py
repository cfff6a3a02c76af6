"""From a store of runs to a decision: frames, comparisons, plots and reports."""
