"""`make test-oldest` runs these tests on an llguidance for which some schemas are refused as too new.

Only the tests that are listed here may be skipped for that, so a refusal of anything else is a failure.
"""

import re

import pytest

from jax_sampling.controllers.grammars import releases

NEEDS = {
    "1.6": [
        r"test_masks_are_within_the_hosts\[uri\]",
        r"test_pydantics_url_fits_without_its_length",
    ],
    "1.7.2": [
        r"test_a_schema_allows_what_is_valid_and_nothing_else\[names by .*",
        r"test_additional_properties_leaves_out_the_patterns\[.*",
        r"test_an_escaped_key_never_passes_its_schema\[.*-beside[12]\]",
        r"test_keys_come_where_properties_or_additional_properties_first_stands",
        r"test_masks_are_the_hosts\[key (patterns|names).*",
        r"test_other_ways_to_an_escaped_key\[schema0\]",
        r"test_pydantic_accepts_what_its_schemas_give\[dict2\]",
    ],
    "1.8": [
        r"test_free_whitespace\[.*",
        r"test_outputs_validate\[options2-.*",
        r"test_whitespace_is_bounded",
    ],
    "1.9": [
        r"test_masks_are_the_hosts\[filtered constants\]",
        r"test_the_refusal_points_to_the_host\[grammar20-max_states=1000\]",
    ],
}


def is_excused(test_name, error):
    """Whether the test is listed under a release newer than the installed one, and met that refusal."""
    return any(
        f"needs llguidance {release} or later" in str(error)
        and not releases.has(tuple(map(int, release.split("."))))
        and any(re.fullmatch(pattern, test_name) for pattern in patterns)
        for release, patterns in NEEDS.items()
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (ValueError, AssertionError) as error:
        if is_excused(item.name, error):
            pytest.skip("needs a newer llguidance")
        raise
