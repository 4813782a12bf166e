import pytest

from episodes.game_model import STYLES, Script

GAMES_PER_STYLE = 40


@pytest.fixture(params=STYLES)
def scripts(request):
    return [Script(request.param, seed) for seed in range(GAMES_PER_STYLE)]
