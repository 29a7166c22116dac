"""What a stored plan shares with the node program. Commands that run on a laptop import it, so it needs no Linux."""

import re
from dataclasses import dataclass

SECRET = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_ID)?$|^SSH_AUTH_SOCK$")


@dataclass(frozen=True)
class Container:
    runtime: str
    name: str
