"""Both players' revenue and costs by product and day, and where the gap between them opens.

`figures` averages a match's ledger, `gaps` attributes the margin, and `report` holds the result, which
`layout` and `charts` present.
"""
