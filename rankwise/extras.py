"""Says what to install when an adapter's framework is missing."""

from importlib.util import find_spec


def require(user: str, package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{user} needs the {package} package, which is not installed. Install rankwise with its {extra!r} "
            f'extra (in a checkout: pip install ".[{extra}]"), or run: pip install {package}',
            name=package,
        )
