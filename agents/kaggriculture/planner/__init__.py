"""The season planner, which optimizes a build plan with OR-Tools for the script to execute.

Except for `PlanFollower` in `agent.py`, it runs on the host, in NumPy, for one game at a time.
A `day` axis starts today and has one row for each day that the plan covers.
"""
