"""What one forward pass has shown so far."""

from .measure import AttentionCall, Totals, measure


class Tally:
    def __init__(self) -> None:
        self.layers: dict[str, Totals] = {}
        self.notes: set[str] = set()  # what the user must know to trust the figures

    def add(self, name: str, call: AttentionCall) -> None:
        """A layer that runs several times in a pass gets the figures of all its calls together."""
        if (totals := measure(call)) is not None:
            self.layers[name] = self.layers[name].pooled(totals) if name in self.layers else totals
