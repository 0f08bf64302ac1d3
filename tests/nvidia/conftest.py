from tests.dra_driver.conftest import node

__all__ = ["node"]
