"""An engine's side of tuning: it picks stored configs, follows the store and reports to the daemon."""
