"""One module for each queue that we compare with. Each has `measure(case, url)`."""
