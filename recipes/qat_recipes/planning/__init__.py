"""`qat train --dry-run`: what a run would cast, export and need, from models with no weights."""
