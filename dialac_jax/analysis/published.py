"""Figures to set beside ours: DIAL-AC's Tables 1 to 4, and Wang et al.'s (2016) scores."""

DUEL, PRIOR = "Duel", "Prior"
ATTACKS = ("carlini_wagner", "elastic_net", "nesterov")
SHIFTS = ("blur", "brightness_contrast", "dct")
PERTURBATIONS = (*ATTACKS, *SHIFTS)
TRAINING_STEPS = 50_000_000
GAMES = ("Jamesbond", "Riverraid", "RoadRunner", "BankHeist", "Seaquest", "TimePilot")

# Each row follows GAMES. The paper does not say what its ± is, so only its means are here.
_CORRELATIONS: dict[str, dict[str, tuple[float | None, ...]]] = {
    DUEL: {
        "spearman": (0.8089, 0.7576, 0.6633, 0.8196, 0.6383, 0.9443),
        "kendall": (0.6175, 0.5571, 0.4693, 0.6292, 0.4579, 0.8121),
        "pearson": (0.7382, 0.1980, 0.4001, 0.5315, 0.5636, 0.8628),
    },
    PRIOR: {
        "spearman": (None, None, 0.5754, 0.6192, None, None),
        "kendall": (None, None, 0.4013, 0.4268, None, None),
        "pearson": (None, None, 0.2531, 0.4275, None, None),
    },
    "carlini_wagner": {
        "spearman": (0.7774, 0.5980, 0.3600, 0.3738, 0.4574, 0.7290),
        "kendall": (0.5898, 0.4256, 0.2446, 0.2994, 0.3155, 0.5567),
    },
    "elastic_net": {
        "spearman": (0.7405, 0.7313, 0.3602, 0.6286, 0.5775, 0.9295),
        "kendall": (0.5519, 0.5277, 0.2463, 0.4532, 0.4119, 0.7888),
    },
    "nesterov": {
        "spearman": (0.7371, 0.6183, 0.5073, 0.6565, 0.5542, 0.9060),
        "kendall": (0.5487, 0.5092, 0.3259, 0.4643, 0.3822, 0.7508),
    },
    "blur": {
        "spearman": (0.7390, 0.6774, 0.4988, 0.2227, 0.5311, 0.9086),
        "kendall": (0.5460, 0.5071, 0.3405, 0.1621, 0.3703, 0.7153),
    },
    "brightness_contrast": {
        "spearman": (0.7119, 0.6707, 0.3850, 0.5663, 0.2993, 0.5898),
        "kendall": (0.5222, 0.4937, 0.2617, 0.4063, 0.2010, 0.4020),
    },
    "dct": {
        "spearman": (0.5955, 0.6396, 0.3221, 0.0365, 0.4327, 0.9000),
        "kendall": (0.4771, 0.4544, 0.2189, 0.0217, 0.2994, 0.7525),
    },
}
_SCORES = {
    DUEL: (1_313, 21_163, 69_524, 1_612, 50_254, 11_666),
    PRIOR: (5_148, 14_522, 57_608, 1_055, 26_358, 9_197),
}


def correlation(game: str, row: str, name: str = "spearman") -> float | None:
    """`row` is an algorithm in clean play, or a perturbation of the Duel agent."""
    values = _CORRELATIONS.get(row, {}).get(name)
    return values[GAMES.index(game)] if values and game in GAMES else None


def change(game: str, function: str) -> float | None:
    """In ρ, from clean play to a perturbation."""
    clean, perturbed = correlation(game, DUEL), correlation(game, function)
    return None if clean is None or perturbed is None else perturbed - clean


def score(game: str, algorithm: str) -> int | None:
    return _SCORES[algorithm][GAMES.index(game)] if game in GAMES else None
