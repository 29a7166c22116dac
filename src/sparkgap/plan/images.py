"""Under which name each node has the recipe's image."""

from sparkgap.node.images import Image
from sparkgap.plan.derived import digest
from sparkgap.plan.survey import Survey


def alias(reference: str) -> str:
    """The name of a worker's copy: `load` cannot restore a digest, and a tag there may be the user's own."""
    return f"localhost/sparkgap-copy:{digest(reference)}"


def on_node(survey: Survey, node: int) -> tuple[str, bool]:
    """The name that the node runs it by, and whether it is there."""
    reference, head, facts = survey.recipe.docker_image, survey.nodes[0].facts, survey.nodes[node].facts
    if pulls_itself(survey, node):
        return reference, reference in facts.images
    own, wanted = facts.images.get(reference), head.images.get(reference)
    if own and ("@" in reference or same(own, wanted)):
        return reference, True
    return alias(reference), same(facts.images.get(alias(reference)), wanted)


def pulls_itself(survey: Survey, node: int) -> bool:
    """The head's image is of no use to another kind of processor."""
    return node == 0 or survey.nodes[node].facts.machine != survey.nodes[0].facts.machine


def same(one: Image | None, other: Image | None) -> bool:
    return one is not None and other is not None and one.fingerprint == other.fingerprint
