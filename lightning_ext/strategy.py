"""Lightning's DDP with rings."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from rankwise.rings import Ring, Rings, open_rings


class RingDDPStrategy(DDPStrategy):
    """DDP with process groups by ring id, in `strategy.rings`."""

    strategy_name = "ddp_rings"

    def __init__(
        self,
        rings: dict[int, Ring | list[int] | list[list[int]]] | None = None,
        data_ring: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._layout, self._data_ring = rings, data_ring
        self._rings: Rings | None = None

    @property
    def rings(self) -> Rings:
        if self._rings is None:
            raise RuntimeError(
                "The rings open when the Trainer starts its processes. Use them from setup() on."
            )
        return self._rings

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return super().distributed_sampler_kwargs if self._rings is None else self._rings.sampler_kwargs

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self._rings is None or self._rings.closed:
            self._rings = open_rings(self._layout, data_ring=self._data_ring)
        if self._data_ring:
            self._ddp_kwargs["process_group"] = self._rings[self._data_ring]

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        # The inherited method would take over the stock "ddp" names.
        strategy_registry.register(cls.strategy_name, cls, description="DDP with rings", override=True)


RingDDPStrategy.register_strategies(StrategyRegistry)
