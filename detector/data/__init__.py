"""From files to records, and from records to batches. Only the loader and its parts import torch."""
