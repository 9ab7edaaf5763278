"""Packed tables, which store catalogs, trees and other wide tables in a few files."""
