import ast
import re

from sparkgap_vllm.adapter import contract
from tests.bed.head import CHECKOUT


def test_the_contract_lists_every_name_that_the_plugin_imports_from_vllm():
    listed = set()
    parts = (
        contract.COMMON,
        contract.V41,
        contract.DRAFT_METHOD,
        contract.DRAFTS,
        contract.IN_PLACE,
        contract.FUSED_DECODE,
        contract.STOCK_KERNELS,
        contract.DISK_CACHE,
    )
    for module, names in (entry for part in parts for entry in part.items()):
        listed |= {module, *(f"{module}.{re.split('[.(]', name)[0]}" for name in names.split())}
    sources = (CHECKOUT / "src/sparkgap_vllm").rglob("*.py")
    imports = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    from_vllm = (node for node in imports if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm")
    assert {f"{node.module}.{alias.name}" for node in from_vllm for alias in node.names} - listed == set()
