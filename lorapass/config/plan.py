"""The plan: every choice that decides how a model is transformed."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lorapass.errors import PlanError, did_you_mean
from lorapass.peft_format.lora_config import settings_of

ALL_LINEAR = "all-linear"
MAX_RANK = 4096
MAX_COUNT = 65536


class Patterns(dict[str, Any]):
    """Values by regex, as PEFT's `rank_pattern`: the first that matches the end of a name wins."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def value_for(self, name: str, default: Any) -> Any:
        found = (value for key, value in self.items() if re.match(rf"(.*\.)?({key})$", name))
        return next(found, default)


def _setting(default: Any, help: str, choices: tuple[Any, ...] = ()) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class Plan:
    """How to adapt, quantize and lay out a model. `Plan()` is ordinary QLoRA.

    Each field is also a flag and a key of a plan file. An invalid one raises `PlanError`.

    Args:
        rank, alpha, dropout, rslora, dora, rank_pattern, alpha_pattern: The adapters, as in PEFT.
        targets, exclude: The linears to adapt: "all-linear", names or suffixes, or a regex.
        target_parameters: Weights to adapt beside those, such as stacked experts.
        train_modules: Modules to train whole.
        seed: Seeds the adapters' initial values, their dropout and the data's order.
        quant, double_quant, block_size: The frozen linears' format: "nf4", "fp4", "int8" or "none".
        keep_experts: Leave stacked experts unquantized and without adapters.
        precision, int8_backward: The dtype of matmuls, and whether a CPU's backward may use int8.
        recompute: Whether backward recomputes activations: "auto", "none" or "full".
        tp, sp, mc2: Tensor-parallel ranks, sequence parallelism, and matmul-collective fusion.
        pp, cuts, schedule: Pipeline stages, the modules at which they begin, and their schedule.
        dp, microbatches: Data-parallel replicas, and the micro-batches of each step.

    Example:
        >>> plan = lorapass.Plan(rank=8, targets=["q_proj", "v_proj"], quant="int8")
        >>> model = lorapass.load("HuggingFaceTB/SmolLM2-135M", plan)
    """

    rank: int = _setting(16, "Rank of each adapter.")
    alpha: float = _setting(32, "The adapter's output is scaled by alpha / rank.")
    dropout: float = _setting(0.0, "Dropout on each adapter's input.")
    targets: str | Sequence[str] = _setting(
        ALL_LINEAR, "Linears to adapt: all-linear, names or suffixes, or a regex."
    )
    seed: int = _setting(0, "Seeds adapter initialisation, adapter dropout and data order.")
    quant: str = _setting("nf4", "Format of frozen linears.", ("nf4", "fp4", "int8", "none"))
    double_quant: bool = _setting(True, "Quantize the scales of 4-bit blocks too.")
    block_size: int = _setting(
        64, "Weights that share one scale.", (32, 64, 128, 256, 512, 1024, 2048, 4096)
    )
    precision: str = _setting(
        "auto", "The dtype in which matmuls compute.", ("auto", "fp32", "bf16", "fp16")
    )
    recompute: str = _setting(
        "auto", "Recompute activations in backward to save memory.", ("auto", "none", "full")
    )
    tp: int = _setting(1, "Tensor-parallel ranks.")
    sp: bool = _setting(False, "Split activations by token between tensor-parallel regions.")
    mc2: str = _setting(
        "auto", "Fuse matmuls with their collectives.", ("auto", "on", "off", "unfused")
    )
    pp: int = _setting(1, "Pipeline stages.")
    microbatches: int = _setting(1, "Micro-batches in each step.")
    schedule: str = _setting("1f1b", "Pipeline schedule.", ("1f1b", "gpipe", "interleaved"))
    dp: int = _setting(1, "Data-parallel replicas.")
    rslora: bool = _setting(False, "Scale by alpha / sqrt(rank).")
    dora: bool = _setting(False, "Train each output's magnitude apart from its direction.")
    train_modules: Sequence[str] = _setting((), "Modules to train whole.")
    cuts: Sequence[str] = _setting(
        (), "The modules at which pipeline stages after the first begin."
    )
    exclude: str | Sequence[str] = _setting((), "Linears to leave out of the targets.")
    rank_pattern: Mapping[str, int] = _setting(Patterns(), "Other ranks for some modules.")
    alpha_pattern: Mapping[str, float] = _setting(Patterns(), "Other alphas for some modules.")
    target_parameters: Sequence[str] = _setting(
        (), "Weights to adapt beside the targets. Of stacked experts, then only these are."
    )
    keep_experts: bool = _setting(False, "Leave stacked experts unquantized and without adapters.")
    int8_backward: str = _setting(
        "auto", "Multiply gradients by frozen weights in int8, on a CPU.", ("auto", "on", "off")
    )

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        check_setting_names(settings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("targets", "exclude", "train_modules", "cuts", "target_parameters"):
            object.__setattr__(self, name, _frozen_names(name, getattr(self, name)))
        for name in ("rank_pattern", "alpha_pattern"):
            object.__setattr__(self, name, _frozen_patterns(name, getattr(self, name)))
        for field in dataclasses.fields(self):
            _check_type(field, getattr(self, field.name))
        self._check_ranges()
        self._check_targets()

    def name_for_patterns(self, module: str) -> str:
        """The name that patterns match: as in PEFT, the weight's if it is a target parameter."""
        is_parameter = any(f".{module}.weight".endswith(f".{t}") for t in self.target_parameters)
        return f"{module}.weight" if is_parameter else module

    def rank_of(self, module: str) -> int:
        return Patterns(self.rank_pattern).value_for(self.name_for_patterns(module), self.rank)

    def alpha_of(self, module: str) -> float:
        return Patterns(self.alpha_pattern).value_for(self.name_for_patterns(module), self.alpha)

    def scale_of(self, module: str) -> float:
        """The factor on the output of that module's adapter."""
        rank = self.rank_of(module)
        return self.alpha_of(module) / (math.sqrt(rank) if self.rslora else rank)

    @classmethod
    def from_peft(cls, config: Any, **overrides: Any) -> Self:
        """The plan with a PEFT config's adapter settings. An option that we lack is refused.

        Args:
            config: A `LoraConfig` or its dict, or the path of an adapter's folder or config file.
            **overrides: Fields of `Plan`, which win over the config.

        Example:
            >>> plan = lorapass.Plan.from_peft(peft.LoraConfig(r=8), quant="none")
        """
        if isinstance(config, str | os.PathLike):
            from lorapass.peft_format.files import CONFIG_FILE, read_config, read_header

            path = Path(config, CONFIG_FILE) if Path(config).is_dir() else Path(config)
            modules, record = read_header(path.parent)
            settings = settings_of(
                record.with_folded(read_config(path)), str(path), is_trained=True
            )
            settings |= record.plan_settings
            if modules and isinstance(names := settings["targets"], list):
                # PEFT keeps the names that matched nothing.
                paths = [f".{module}" for module in modules]
                used = [n for n in names if any(p.endswith(f".{n}") for p in paths)]
                # A stack's key has only its module's name.
                is_complete = all(any(p.endswith(f".{n}") for n in used) for p in paths)
                if is_complete or "target_parameters" in settings:
                    settings["targets"] = used
        else:
            options = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
            public = {key: value for key, value in options.items() if not key.startswith("_")}
            settings = settings_of(public, type(config).__name__, is_trained=False)
        return cls(**settings | overrides)

    @property
    def world_size(self) -> int:
        """How many processes run this plan."""
        return self.tp * self.pp * self.dp

    @property
    def divides_batches(self) -> bool:
        return self.dp * self.pp * self.microbatches > 1

    def _check_ranges(self) -> None:
        _require(1 <= self.rank <= MAX_RANK, "rank", self.rank, f"from 1 to {MAX_RANK}")
        _require(0 < self.alpha < math.inf, "alpha", self.alpha, "a finite number above 0")
        _require(0 <= self.dropout < 1, "dropout", self.dropout, "at least 0 and below 1")
        _require(0 <= self.seed < 2**63, "seed", self.seed, "from 0 to 2**63 - 1")
        for name in ("tp", "pp", "microbatches", "dp"):
            count = getattr(self, name)
            _require(1 <= count <= MAX_COUNT, name, count, f"at least 1 and at most {MAX_COUNT}")
        _require(self.pp > 1 or not self.cuts, "cuts", self.cuts, "empty unless pp is above 1")

    def _check_targets(self) -> None:
        has_target = bool(self.targets or self.target_parameters)
        _require(has_target, "targets", self.targets, "at least one name, or a regex")
        for name in ("targets", "exclude"):
            if isinstance(getattr(self, name), str):
                _check_regex(name, getattr(self, name))


def check_setting_names(names: Iterable[str]) -> None:
    """Refuse any name that is not a field of `Plan`."""
    known = [field.name for field in dataclasses.fields(Plan)]
    for name in names:
        if name not in known:
            raise PlanError(f"unknown plan key {name!r}.{did_you_mean(name, known)}")


def _require(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise PlanError(f"{name}={value!r} is invalid: it must be {expected}")


def _frozen_names(name: str, value: Any) -> str | tuple[str, ...]:
    if name in ("targets", "exclude") and isinstance(value, str):
        return value
    is_names = isinstance(value, list | tuple | set | frozenset) and all(
        isinstance(item, str) and item for item in value
    )
    _require(is_names, name, value, "a list of names")
    return tuple(sorted(value) if isinstance(value, set | frozenset) else value)


def _frozen_patterns(name: str, value: Any) -> Patterns:
    types, limit = ((int,), MAX_RANK) if name == "rank_pattern" else ((int, float), math.inf)
    is_valid = isinstance(value, Mapping) and all(
        isinstance(key, str)
        and key
        and type(number) in types
        and 0 < number <= limit
        and number < math.inf
        for key, number in value.items()
    )
    _require(is_valid, name, value, f"a table from names or regexes to valid {name[:-8]}s")
    for key in value:
        _check_regex(name, key, within="(.*\\.)?({})$")
    return Patterns(value)


def _check_regex(name: str, pattern: str, within: str = "{}") -> None:
    try:
        re.compile(within.format(pattern))
    except re.error as error:
        raise PlanError(f"{name}={pattern!r} is no valid regex: {error}") from None


def _check_type(field: "dataclasses.Field[Any]", value: Any) -> None:
    if field.type is bool:
        _require(isinstance(value, bool), field.name, value, "true or false")
    elif field.type is int:
        _require(type(value) is int, field.name, value, "a whole number")
    elif field.type is float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        _require(is_number, field.name, value, "a number")
    choices = field.metadata["choices"]
    if choices and value not in choices:
        names = [str(choice) for choice in choices]
        hint = did_you_mean(value, names) if isinstance(value, str) else ""
        raise PlanError(
            f"{field.name}={value!r} is invalid: it must be one of {', '.join(names)}.{hint}"
        )


def checked_plan(plan: Plan | None) -> Plan:
    if plan is not None and not isinstance(plan, Plan):
        raise PlanError(f"expected a lorapass.Plan, not a {type(plan).__name__}")
    return Plan() if plan is None else plan
