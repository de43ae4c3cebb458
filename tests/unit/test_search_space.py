import pytest

from td3.errors import SettingError
from td3.experiments.search_space import validate_search_space


@pytest.mark.parametrize(
    ("space", "expected_message"),
    [
        ({}, "is empty"),
        ({"gama": [0.9]}, "'gamma'"),
        ({"gamma": [2]}, "gamma must be"),
        ({"gamma": 0.9}, "list of choices"),
        ({"gamma": {"low": 0.9, "high": 0.1}}, "low < high"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "low > 0"),
    ],
)
def test_invalid_search_space_is_rejected(space, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        validate_search_space(space, "default")
