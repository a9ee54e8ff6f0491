"""The client, and the two engines that train a cohort of them."""
