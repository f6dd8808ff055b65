"""What makes the algorithm fast and safe. Not public: any name here may change or move in any release."""
