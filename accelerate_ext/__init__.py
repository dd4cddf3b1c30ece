from accelerate_ext.rings import prepare_rings

__all__ = ["prepare_rings"]
