"""Says why the gateway cannot listen on its address."""

from sparkgap.core.errors import SparkgapError


def listen_problem(host: str, port: int, error_name: str) -> SparkgapError:
    if error_name == "EADDRINUSE":
        fix = f"stop what `ss -ltnp sport = :{port}` shows, or add --set port=NUMBER."
        return SparkgapError(f"head: port {port} is already in use.", fix=fix)
    if error_name == "EACCES":
        return SparkgapError(f"head: only root may listen on port {port}.", fix="add --set port=8888.")
    fix = "set `host` to one of its addresses, or to 0.0.0.0 for all of them."
    return SparkgapError(f"head: {host} is not an address of this machine.", fix=fix)
