from sparkgap.measure.bench.prompts import KINDS
from sparkgap.measure.verify.catalog import FEATURES, NAMES
from sparkgap.recipes import claims


def test_a_recipe_can_claim_exactly_what_verify_and_bench_test():
    assert set(claims.FEATURES) == FEATURES
    assert list(NAMES) == claims.CHECKS
    assert (*KINDS, "prefill") == claims.SPEED_KINDS
