from streamtok.rows.documents import packed

__all__ = ["packed"]
