"""The parts that vary, by name. Nothing else names one, and docs/adding-a-part.md says how to add one."""

import pkgutil
import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from importlib.metadata import EntryPoints, distributions
from typing import TYPE_CHECKING, TypeVar

from orchestrator.errors import KorchError

if TYPE_CHECKING:
    from orchestrator.features.config import FrontEnd
    from orchestrator.networks import NetworkSpec
    from orchestrator.objectives import Objective
    from orchestrator.optimizers import OptimizerSpec
    from orchestrator.options import Part
    from orchestrator.units import Units

_Part = TypeVar("_Part", bound="Part", covariant=True)

USER_MODULE = "package.module:Class"


class Registry(Mapping[str, _Part]):
    """The values of one option: korch's own, of which the first is the default, and those of entry points.

    Each names a class, as `module:Class`, which is imported on use.
    """

    def __init__(self, option: str, own: Mapping[str, str]) -> None:
        self.option, self.default = option, next(iter(own))
        self._own = {name: f"orchestrator.{place}" for name, place in own.items()}
        self._parts: dict[str, _Part] = {}

    @cached_property
    def _places(self) -> dict[str, str]:
        added = _entry_points().select(group=f"korch.{self.option}")
        return self._own | {each.name: each.value for each in added if each.name not in self._own}

    def __getitem__(self, name: str) -> _Part:
        name = self.entry(name)
        if name not in self._parts:
            if not (place := self._places.get(name)):
                raise KorchError(f"there is no {self.option}={name}. Install the package that adds it.")
            try:
                self._parts[name] = pkgutil.resolve_name(place)()
            except (ImportError, AttributeError) as error:
                problem = f"{self.option}={name} cannot be loaded from {place}: {error}"
                raise KorchError(f"{problem}. Repair or uninstall the package that adds it.") from None
        return self._parts[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.entry(name) in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def entry(self, name: str) -> str:
        """An entry such as `hub:NAME` serves all names that begin so."""
        if (prefixed := f"{name.partition(':')[0]}:NAME") in self._places and ":" in name:
            return prefixed
        return USER_MODULE if USER_MODULE in self._own and re.search(r"[:.](?!py$)\w+$", name) else name


@cache
def _entry_points() -> EntryPoints:
    every = (each for package in distributions() for each in package.entry_points)
    return EntryPoints(each for each in every if each.group.startswith("korch."))


OBJECTIVES: "Registry[Objective]" = Registry(
    "objective",
    {
        "ctc": "objectives.ctc:Ctc",
        "ce": "objectives.nnet2:Nnet2",
        "lfmmi": "objectives.lfmmi:Lfmmi",
        "nnet3": "objectives.nnet3:Nnet3Chain",
    },
)
NETWORKS: "Registry[NetworkSpec]" = Registry(
    "model",
    {
        "tdnn": "networks:TdnnSpec",
        "tdnnf": "networks:TdnnfSpec",
        "gcnn": "networks:GcnnSpec",
        "conformer": "networks:ConformerSpec",
        "deepspeech": "networks:DeepSpeechSpec",
        "pnorm": "objectives.nnet2:PnormSpec",
        "nnet3": "objectives.nnet3:Nnet3Spec",
        "hf:NAME": "networks.pretrained:PretrainedSpec",
        USER_MODULE: "networks.user:UserSpec",
    },
)
OPTIMIZERS: "Registry[OptimizerSpec]" = Registry(
    "optimizer",
    {
        "muon": "optimizers:MuonSpec",
        "adam": "optimizers:AdamSpec",
        "natural": "optimizers:NaturalSgdSpec",
        "sgd": "optimizers:SgdSpec",
        "nnet3": "objectives.nnet3:Nnet3SgdSpec",
    },
)
UNITS: "Registry[Units]" = Registry(
    "units",
    {"characters": "units.alphabet:Characters", "phones": "units.lexicon:Phones", "bpe": "units.bpe:Bpe"},
)
FRONT_ENDS: "Registry[FrontEnd]" = Registry(
    "feature_type",
    {
        "fbank": "features.config:Fbank",
        "mfcc": "features.config:Mfcc",
        "whisper": "features.encoder_inputs:Whisper",
        "whisper128": "features.encoder_inputs:Whisper128",
        "wav2vec2": "features.encoder_inputs:Wav2Vec2",
        "wav2vec2_raw": "features.encoder_inputs:RawWav2Vec2",
    },
)
REGISTRIES: "tuple[Registry[Part], ...]" = OBJECTIVES, NETWORKS, OPTIMIZERS, UNITS, FRONT_ENDS
