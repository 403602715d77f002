from tests.store.databases import each_database, postgres, store_env

__all__ = ["each_database", "postgres", "store_env"]
