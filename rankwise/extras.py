"""Says what to install when an adapter's framework is missing, or is a release that the adapter cannot use."""

from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec
from operator import attrgetter


def require(user: str, package: str, extra: str) -> None:
    """Raises if `package`, which `user` needs and rankwise's `extra` brings, is not installed."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{user} needs the {package} package, which is not installed. Install rankwise with its {extra!r} "
            f'extra (in a checkout: pip install ".[{extra}]"), or run: pip install {package}',
            name=package,
        )


def require_names(package: str, owner: object, names: Iterable[str], *, modules: Iterable[str] = ()) -> None:
    """Raises if a release of `package` has moved any of the dotted `names` under `owner`, or any of `modules`.

    Setting or overriding a name that has moved would fail silently.
    """
    missing = [module for module in modules if find_spec(module) is None]
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            missing.append(name)
    if missing:
        raise RuntimeError(
            f"{package} {version(package)} no longer has {', '.join(missing)}, without which checkpoints and means "
            f"could be wrong. Upgrade rankwise, or install a release of {package} that its README lists."
        )
