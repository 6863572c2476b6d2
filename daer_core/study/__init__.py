"""The stages of a study, as typed functions of a `Task`."""
