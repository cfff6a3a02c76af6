"""`labctl quality`: how far each variant's output departs from the first variant's.

Nothing is imported here, because `size` uses parts of this package. The study's class is in `quality_study.py`.
"""
