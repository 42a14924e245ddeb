"""The numbers and the words of each figure. `report/` only draws them."""
