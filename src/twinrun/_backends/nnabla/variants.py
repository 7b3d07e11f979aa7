"""The ways to run an NNabla case. They can be listed and checked where NNabla is not installed."""

from twinrun._backends.settings import Observed, Repeat, Settings
from twinrun._backends.shared import saving
from twinrun._errors import NoEffect

EXPANDED, NETWORK = "NNabla expanded ", "it ran the network "  # each starts a sign
OWN = "own"


class Expanded(Settings):
    usage = "expanded"
    summary = "a file's repeat loops as NNabla expands them, beside the loops run turn by turn"

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if found := [sign for sign in observed - other if sign.startswith(EXPANDED)]:
            return found[0]
        raise NoEffect("the network has no repeat loops")


class Reload(saving.Reload):
    summary = "saved as a .nnp and run from that in a fresh process; also at another batch size"
    formats = ("h5", "protobuf", OWN)


class Resume(saving.Resume):
    formats = Reload.formats


class Network(Settings):
    usage = "network[:NAME]"
    summary = "the network of a file that has this name, in place of the one that is trained"

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if found := [sign for sign in observed - other if sign.startswith(NETWORK)]:
            return found[0]
        raise NoEffect("both sides ran the same network. Name another, as in network:runtime")


ALL = (Repeat, Expanded, Reload, Resume, Network)
