"""The re-query loop: from a batch of answers to decisions and new labelling tasks."""
