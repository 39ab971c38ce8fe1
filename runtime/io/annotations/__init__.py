"""Parsers for COCO, YouTube-VIS, MOTS and MOTChallenge annotations."""
