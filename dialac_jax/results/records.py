"""The records that a work directory keeps as JSON. docs/formats.md explains their fields."""

from msgspec import Struct, field

from dialac_jax.detection.protocol import DiagnoseSettings
from dialac_jax.files import Json
from dialac_jax.results.request import Request
from dialac_jax.results.settings import EvaluateSettings

CLEAN, GAMES, RANDOM_GAMES, CALIBRATION = "clean", "games", "random-games", "calibration"
THEORY, FILM, CERTIFIED = "theory", "film", "certified"
CERTIFIED_BY_BUDGET, SAMPLED = "certified-by-budget", "sampled"
CLOSED_LOOP, OFFLINE = MODES = "closed_loop", "offline"
TRAINED = "trained"  # The name of a policy that was trained in its work directory.
FROM_PYTHON = "(given from Python)"  # What a config records of an object, which it cannot hold.
NEVER_PERTURBED = "no step of it was perturbed"  # Why an episode is undetermined.

CORNERS = (2, 4, 8)  # Convexity is tried on a segment, and on two sizes of simplex.
FACTORS = (0.1, 10, 100)  # That Q is rescaled by.
SHARES = tuple(tenths / 10 for tenths in range(11))  # Of steps at which the audit changes actions.
RARELY = 0.01  # The supplement's Figure 8 has this share too.

Strength = float | int | str | bool | list | None


def modified_trace(rank: str, share: float) -> str:
    return f"modified-{rank}-{share}" if share else "unmodified"


def worst_case_trace(epsilon: float) -> str:
    return f"greedy-worst-case-{epsilon}"


class Receipt(Struct, frozen=True):
    """The trace that a number came from, and how many of its episodes. None is all."""

    key: str
    episodes: int | None = None


Receipts = dict[str, Receipt]


class Unit(Struct, frozen=True):
    """One condition, at one strength, in one mode."""

    trace: str
    condition: str
    mode: str
    function: str = ""
    swept: str | None = None
    strength: Strength = None
    max_steps: int | None = None  # Of a closed-loop episode.
    is_shift: bool = False
    example: str | None = None  # The trace that holds one.
    film: str | None = None  # The same.

    @property
    def label(self) -> str:
        if not self.swept:
            return self.condition
        strength = f"{self.strength:.3g}" if isinstance(self.strength, float) else self.strength
        return f"{self.condition} ({self.swept} {strength})"


class EpisodeRow(Struct, kw_only=True):
    """A row of episodes.csv."""

    condition: str
    mode: str
    strength: Strength = None
    episode: int
    steps: int
    score: float | None = None
    capped: bool | None = None
    spearman: float
    kendall: float
    pearson: float
    clean_spearman: float
    undetermined: str = ""
    zero_gradient_share: float
    flipped_share: float | None = None
    l1: float | None = None
    l2: float | None = None
    linf: float | None = None
    lpips: float | None = None
    noise_spearman: float | None = None
    replayed_spearman: float | None = None
    gap_2: float | None = None
    convex_2: float | None = None
    gap_4: float | None = None
    convex_4: float | None = None
    gap_8: float | None = None
    convex_8: float | None = None
    clean_score: float | None = None
    lives_lost: float | None = None
    regret: float | None = None
    no_gradient_share: float | None = None
    not_finite_share: float | None = None


class TheoryRow(Struct, kw_only=True):
    """A row of theory.csv."""

    episode: int
    spearman: float
    untrained_spearman: float
    nonzero_spearman: float
    slope_spearman: float
    tenth_spearman: float = field(name="times_0.1_spearman")
    tenfold_spearman: float = field(name="times_10_spearman")
    hundredfold_spearman: float = field(name="times_100_spearman")
    identity_error: float | None
    unevenness: float | None
    tightness: float | None
    relative_distance: float | None
    ascent_growth: float | None
    ascent_rising_share: float | None
    gap_2: float | None
    convex_2: float | None
    gap_4: float | None
    convex_4: float | None
    gap_8: float | None
    convex_8: float | None
    untrained_gap_2: float | None
    untrained_convex_2: float | None
    untrained_gap_4: float | None
    untrained_convex_4: float | None
    untrained_gap_8: float | None
    untrained_convex_8: float | None
    units_advantage_spearman: float | None = None
    units_grad_norm_spearman: float | None = None
    fixed_units_spearman: float | None = None


class ReturnUnits(Struct, frozen=True):
    """The training settings that say what a Q-value is an estimate of."""

    discount: float
    rewards: str
    life_ends_return: bool
    life_penalty: float
    death_lag_steps: int
    reward_lag_steps: int


class AuditFacts(Struct):
    """What an audit needs of a policy besides its traces. `uncertifiable` is a reason."""

    epsilons: tuple[float, ...]
    minimum_score: float | None
    units: ReturnUnits
    units_assumed: bool
    uncertifiable: str | None = None


class RobustnessFacts(Struct):
    """The budgets of the robustness table. `uncertifiable` is a reason."""

    epsilons: tuple[float, ...]
    uncertifiable: str | None = None


class Evaluation(Struct, kw_only=True):
    """What the evaluate stage found. `episodes` are by trace.

    `film` is the condition of the trace `FILM`, in a folder whose units have no films of their own.
    """

    game: str
    policy: str
    policy_digest: str
    seed: int
    description: Json
    settings: EvaluateSettings
    conditions: list[Json]
    notes: list[str]
    receipts: Receipts
    units: list[Unit]
    episodes: dict[str, list[EpisodeRow]]
    theory: list[TheoryRow] = []
    film: str | None = None
    audit: AuditFacts | None = None
    robustness: RobustnessFacts | None = None


class Judgement(Struct):
    """Algorithm 1's `Outcome` on one episode."""

    verdict: str
    spearman: float
    mean: float
    deviation: float
    steps: int
    reason: str = ""


class Diagnosis(Struct, kw_only=True):
    """What the diagnose stage found.

    Attributes:
        evaluation: the checksum of the evaluation that it judged.
        config: the settings that made both.
        verdicts: by trace.
        trials: the monitor's traces, by label.
    """

    evaluation: str
    config: Json
    settings: DiagnoseSettings
    verdicts: dict[str, list[Judgement]]
    trials: dict[str, str]
    receipts: Receipts
    notes: list[str]


class LastCommand(Struct):
    """The settings that the next command goes on with, and whose results the folder holds."""

    config: Json
    policy_digest: str | None = None
    request: Request | None = None
