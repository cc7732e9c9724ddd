from streamtok.rows.documents import pairs

__all__ = ["pairs"]
