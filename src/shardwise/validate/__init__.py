"""Proves sharding rules by running them on simulated ranks."""

from shardwise.validate.checking import Counterexample, Missing, RuleReport, Status, check, select

__all__ = ["Counterexample", "Missing", "RuleReport", "Status", "check", "select"]
